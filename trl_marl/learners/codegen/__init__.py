"""Turn recorded tensor operations into machine code for this processor, through LLVM.

``lowering`` restates each operation as a loop. ``rows`` and ``schedule`` gather the loops that can
run on the same tile of rows, ``tiles`` cuts them to it, and ``fusion`` joins their bodies.
``kernels`` and ``products`` write the code, and ``driver`` calls it, on several threads.
"""
