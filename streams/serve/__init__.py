"""`reweigh serve`: predictions in reply to HTTP requests. Start at `server.py`."""
