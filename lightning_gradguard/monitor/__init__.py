"""What is measured on every step."""
