"""The mathematics of Ozaki emulation, as elementwise functions that kernel bodies can call.

Each row is scaled by a power of two and rounded to wide integers. A *code* writes them as several
int8 arrays, the *planes*: `Slices` as their bytes, `Moduli` as their residues. Products of planes
give the int8 *digits* of the integer product, which are joined and rounded once.

Every step is exact or a lone IEEE addition, in int32 and the operand's own float type, so no
fusion, reciprocal or flushed subnormal changes a bit.
"""

from jaxquant.multiword.config import Code, OzakiConfig
from jaxquant.multiword.moduli import MAX_MODULI, Moduli
from jaxquant.multiword.scales import PowerOfTwo
from jaxquant.multiword.slices import MAX_SLICES, Slices
