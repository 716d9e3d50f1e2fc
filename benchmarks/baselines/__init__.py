"""What people would run in place of Triptych, each set up to do its best."""
