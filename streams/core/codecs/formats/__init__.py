"""One file for each way of writing a record's value. Whatever the format, what is read is what JSON could hold."""
