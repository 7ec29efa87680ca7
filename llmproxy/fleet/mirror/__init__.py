"""An engine's prefix cache, as its KV events show it. It needs no tokenizer, and does no I/O.

Each request carries a tag, which the engine repeats when it stores the request's blocks. That ties the
prompt's bytes, which we know, to the engine's blocks, whose removal we are told of.
"""
