"""The formats of users' records, in and out."""
