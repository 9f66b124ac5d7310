"""The built-in strategies. They import only what a program may import."""
