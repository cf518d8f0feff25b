"""Run by test_processes.py: one token has an invalid route, and nothing catches the error."""

import arrays
import rig as rigs

rig = rigs.Rig("1A1F")
layer = arrays.per_rank(
    lambda link, x, ids, w: rigs.round_trip(link, x, ids.at[2, 1].set(12), w), rig.meshes["attention"]
)
with rig.exchange:
    rig.exchange.run(attention=lambda link: layer(link, *rig.inputs(0)), ffn=rig.ffn())
