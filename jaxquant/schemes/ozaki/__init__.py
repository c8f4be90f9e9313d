"""Ozaki emulation: float products of any precision, from exact int8 products."""

from jaxquant.schemes.ozaki.exact import ExactScheme
from jaxquant.schemes.ozaki.scheme import OzakiScheme
