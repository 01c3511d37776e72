"""What processes say to each other: messages, errors, settings and metadata types.

Begin with `wire`, which has the header, and `apis`, which lists every request. A message's `tag`
and its fields' names are part of the format: `tests/formats` compares them with saved bytes.
"""
