"""What processes say to each other: messages, errors, settings and metadata types."""
