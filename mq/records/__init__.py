"""The record batch, which is the same from producer to disk to consumer."""
