"""An engine's prefix cache, as its KV events show it. It needs no tokenizer, and does no I/O.

Only `contract` can be imported without the `events` extra.

We know a prompt as blocks of bytes, and the engine knows it as blocks of tokens. Each request carries a tag,
which the engine repeats when it stores the request's blocks, and that ties the two together:

    our blocks       [   a   ][    b    ][     c     ]
    anchors                  |          |            |
    engine's blocks  [1][2][3][4][5][6][7][8][9][10][11] [12][13]
    marks                *     *     *     *      *   *        *
                     <------------- prompt ------------> <reply>

A *mark* is an engine's block that we watch. An *anchor* says how many tokens lie before the end of one of our
blocks, and which mark is nearest. A *chain* follows one request's stores, and makes both. When the engine
removes 13 down to 7, the anchor of `c` leads back to mark 6, so that much of the prompt is still cached.
"""
