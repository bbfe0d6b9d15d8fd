"""Turn finished runs into tables, figures and one page."""
