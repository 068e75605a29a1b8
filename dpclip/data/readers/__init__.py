"""Readers turn a source into a `Table`, one file a format.

They share `text` (bytes to text, and size limits), `fields` (records with no header) and `storage` (embedded images).
"""
