"""`Admin`, with one module for each subject and one function for each call.

A function holds its call's signature, manual, checks and steps (see `steps`). `api` makes the
blocking methods from those functions, and `mq.aio.admin` the asyncio ones.
"""
