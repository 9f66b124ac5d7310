"""What SINGA defines in protocol buffers, without that library."""
