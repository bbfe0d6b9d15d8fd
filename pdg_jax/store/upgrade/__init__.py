"""All that is known about earlier formats. Only `store` imports this, as it opens a file.

Up to version 3, a record's keys decide what it needs, and not its version: version 3 wrote its own number on any record
that it resumed. Digests are verified before the upgrade, on the JSON as it was stored.
"""
