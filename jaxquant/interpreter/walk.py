"""The evaluation loop: runs a program, and hands each contraction to a handler."""

import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jaxquant.interpreter import third_party
from jaxquant.interpreter.control import CONTROL_RULES
from jaxquant.interpreter.custom import CUSTOM_CALLS, Original, enter_custom
from jaxquant.interpreter.handlers import KEPT, SiteInfo, Substitute, keep
from jaxquant.interpreter.origins import CONSTANT, DERIVATIVE, Origin, applied_values, low_rank_sums
from jaxquant.interpreter.products import flops_of, obstacle_of, replaced
from jaxquant.interpreter.visit import Cursor, Visit
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.primitives import CONTRACTIONS, REPLACEMENT, RESHAPING, SUBSTITUTED
from jaxquant.tracking.access import Value, arrays_of, follow
from jaxquant.tracking.codes import look_up
from jaxquant.tracking.keep_quantized import decode_p, value_of_codes

# A site's source is the innermost line outside JAX and this package.
source_info_util.register_exclusion(os.path.join(os.path.dirname(os.path.dirname(__file__)), ""))

_OWN = frozenset({REPLACEMENT, SUBSTITUTED, decode_p.name})
# Primitives that may hold products which the interpreter cannot reach.
_OPAQUE = frozenset(
    {"pallas_call", "mpmd_map", "core_map", "ffi_call", "pure_callback", "call_exported"}
    | {"scaled_dot", "scaled_matmul_wrapper", "dot_product_attention_fwd_wrapper"}
    | {"dot_product_attention_bwd_wrapper", "call_tf"}
    | {"lu", "cholesky", "triangular_solve", "qr", "geqrf", "geqp3", "householder_product"}
    | {"ormqr", "eig", "eigh", "svd", "schur", "hessenberg", "tridiagonal", "symmetric_product"}
    | {"bcoo_dot_general", "bcsr_dot_general", "bcoo_spdot_general", "bcoo_dot_general_sampled"}
    | {"coo_matmat", "coo_matvec", "csr_matmat", "csr_matvec", "spsolve"}
    | {"cusparse_spmv", "cusparse_spmm", "rnn_fwd", "rnn_bwd", "cudnn_fusion", "buffer_callback"}
    | {"cholesky_update", "scaled_matmul", "dot_product_attention_fp8_fwd_wrapper"}
    | {"dot_product_attention_fp8_bwd_wrapper"}
)


class Walker(Cursor):
    """Evaluates programs. It enters calls that may hold a contraction, and binds all the rest."""

    def run(
        self,
        program: Program,
        args: list[Value],
        origins: Sequence[Origin],
        wanted: Sequence[bool] = (),
    ) -> list[Value]:
        """Evaluates a program. `wanted` flags results that are then multiplied by activations."""
        origin_of = self.origins.of(program, origins)
        applied = applied_values(program, self.origins, origins, wanted)
        sums, products = low_rank_sums(program, origin_of, applied)

        def apply(eqn: Equation, operands: list[Value]) -> list[Value]:
            var, origins = next(iter(eqn.outvars), None), list(map(origin_of, eqn.invars))
            if var in products:
                origins = [origin._replace(adapter=True) for origin in origins]
            used = [id(x) in applied and origin_of(x).is_weight for x in eqn.outvars]
            results = self._apply(eqn, operands, origins, used)
            if var in sums:
                base, update = operands[sums[var]], operands[1 - sums[var]]
                update = Value(-update.array) if eqn.primitive.name == "sub" else update
            elif eqn.primitive.name in RESHAPING and operands[0].terms:
                base, update = (self._apply(eqn, [x], origins, used)[0] for x in operands[0].terms)
            else:
                return results
            return [Value(results[0].array, terms=(base, update))]

        return program.evaluate(args, apply, Value)

    def _apply(
        self, eqn: Equation, operands: list[Value], origins: list[Origin], wanted: list[bool]
    ) -> list[Value]:
        name = eqn.primitive.name
        if eqn.primitive is decode_p:
            return [value_of_codes(eqn, operands)]
        followed = name == "jit" and any(operand.access for operand in operands)
        # Inlining a jit lets its results keep two things that cannot cross a call: a weight's
        # separate low-rank update, and an access path with an index that was computed inside.
        inlined = name == "jit" and (any(wanted) or (followed and not self._is_relevant(eqn)))
        inlined = inlined and compat.is_plain_jit(eqn)
        if inlined or followed or self._is_relevant(eqn):
            inner = self.but(scopes=self.scopes + compat.scopes_of(eqn))
            if inlined:
                return inner.run(Program.of(eqn.params["jaxpr"]), operands, origins, wanted)
            if name in CONTRACTIONS or name == REPLACEMENT:
                operands = list(map(self._operand, operands, origins))
            if (results := inner._handle(Visit(inner, eqn, operands, origins))) is not None:
                return results
        accesses = follow(eqn, operands)
        if self.watcher and name not in CONTRACTIONS:
            self.watcher(eqn, [x.access for x in operands], accesses)
        if (rows := look_up(eqn, operands, accesses)) is not None:
            return [Value(rows, accesses[0])]
        return list(map(Value, compat.bind(eqn, arrays_of(operands)), accesses))

    def _handle(self, visit: Visit) -> list[Value] | None:
        """Enters a call, or hands a site to the handler. None if the equation stays as it is."""
        eqn, operands, name = visit.eqn, visit.operands, visit.eqn.primitive.name
        if name in CONTROL_RULES or name in CUSTOM_CALLS:
            return CONTROL_RULES.get(name, enter_custom)(visit)
        original = Original(visit)
        if program := self._expansion(eqn):
            return original.enter(program, operands)
        found = self._describe(eqn, operands, visit.origins)
        answer = self.handler(found)
        if answer is keep:
            with jax.named_scope(KEPT):
                return visit.bind(arrays_of(operands))
        if isinstance(answer, Substitute) and name == REPLACEMENT:
            return [Value(answer.compute(*operands))]
        if isinstance(answer, Substitute):
            return original.substitute(answer, operands)
        return [Value(replaced(eqn, operands, answer))] if answer and not found.obstacle else None

    def _operand(self, x: Value, origin: Origin) -> Value:
        """Drops the access path of rows looked up in a table, since they are activations."""
        looked_up = x.access and x.access.cut and x.access.leaf not in self.state
        return Value(x.array) if looked_up and not origin.is_weight else x

    def _is_relevant(self, eqn: Equation, rules: bool = True) -> bool:
        """Whether an equation may hold a contraction; in its custom rules too, if `rules`."""
        name = eqn.primitive.name
        if name in CONTRACTIONS or name in _OPAQUE or name in _OWN:
            return True
        if name in CUSTOM_CALLS and rules and not compat.is_activation(eqn):
            return True
        if name == "call_hi_primitive":  # Inspect its expansion, ignoring derivative rules.
            expansion = third_party.traced(eqn, eqn.primitive.to_lojax)
            return expansion is None or self._holds(expansion, rules=False)
        if name == "io_callback":
            return bool(eqn.outvars)
        if expansion := self._expansion(eqn):
            return self._holds(expansion, rules=False)
        entered = rules and name in CONTROL_RULES
        if any(self._holds(program, entered) for program in compat.programs_in(eqn)):
            return True
        return third_party.is_external(eqn.primitive) and third_party.may_multiply(eqn)

    def _expansion(self, eqn: Equation) -> Program | None:
        """What another library's primitive computes, if it can be entered."""
        if eqn.primitive.name == SUBSTITUTED and eqn.params["original"].answer is None:
            return Program.of(eqn.params["jaxpr"])
        if eqn.primitive.name in _OPAQUE or not third_party.is_external(eqn.primitive):
            return None
        if eqn not in self.expansions:
            self.expansions[eqn] = third_party.expansion(eqn)
        return self.expansions[eqn]

    def _holds(self, program: Program, rules: bool) -> bool:
        key = (program.jaxpr, rules)
        if key not in self.relevant:
            self.relevant[key] = any(self._is_relevant(eqn, rules) for eqn in program.jaxpr.eqns)
        return self.relevant[key]

    def _describe(
        self, eqn: Equation, operands: Sequence[Value], origins: Sequence[Origin]
    ) -> SiteInfo:
        name = eqn.primitive.name
        avals = tuple(atom.aval for atom in eqn.invars)
        result = eqn.outvars[0].aval if eqn.outvars else None
        obstacle: str | None = f"opaque call: the products inside {name} cannot be reached"
        facts: dict[str, Any] = {}
        if name in CONTRACTIONS:
            avals, origins, operands = avals[:2], origins[:2], operands[:2]
            obstacle = obstacle_of(eqn, *avals)
            facts = {
                "weights": tuple(x.is_weight for x in origins),
                "named": tuple(x.is_leaf_weight for x in origins),
                "keys": tuple(x.key * x.is_weight for x in origins),
                "cached": tuple(bool(x.access and x.access.leaf in self.state) for x in operands),
                "softmax": tuple(x.softmax for x in origins),
                "adapter": any(x.adapter for x in origins),
                "flops": flops_of(eqn, *avals),
            }
        key = max((origin for origin in origins if origin.is_weight), default=CONSTANT).key
        path = "/".join(s for s in self.scopes if s != KEPT) + (f":{key}" if key else "")
        if KEPT in self.scopes:
            obstacle = "an inner decorator keeps it native"
        if DERIVATIVE in origins:  # Not counted, so a rule's forward products keep their names.
            unique = f"{path}#derivative"
        else:
            self.seen[path] += 1
            unique = path if self.seen[path] == 1 else f"{path}#{self.seen[path]}"
        return SiteInfo(
            path=path,
            name=unique,
            primitive=name,
            params=eqn.params,
            operands=avals,
            result=result,
            sources=tuple(x.base.source for x in operands),
            prepared=tuple(x.prepared for x in origins),
            **facts,
            loops=self.loops,
            repeats=self.repeats,
            in_custom_rule=self.in_custom_rule,
            manual=self.manual,
            source=source_info_util.summarize(eqn.source_info),
            obstacle=obstacle,
            kept=KEPT in self.scopes,
        )
