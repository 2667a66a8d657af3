"""`HangWatchdog`, and the sentinel process that watches each rank from outside."""
