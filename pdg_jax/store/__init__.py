"""What is kept on disk: runs, bundles and sweeps, and the upgrade of their earlier formats."""
