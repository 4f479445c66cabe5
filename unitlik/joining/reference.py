"""The reference distribution of a product of fits, whose intervals are no narrower than the fits' own allow.

Each fit has a share of the information on the focus. Their degrees of freedom combine as in Satterthwaite (1946).
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from unitlik.focus.base import LinearFocus
from unitlik.inference.default_reference import profile_reference, residual_df
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.shares import Share, combined_reference
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.modes import modes_of
from unitlik.likelihood.capabilities import excess_variance_of
from unitlik.likelihood.source import Source
from unitlik.models.product import Part, Product, sum_derivatives
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING, TINY


class JointReference:
    """Each share of the information is weighted by its own fit's dispersion, scale or robust covariance."""

    def __init__(self, sources: Mapping[Hashable, Source]) -> None:
        self.sources = sources

    def __call__(self, source: Source, profile: Profile) -> ReferenceDistribution:
        reference = combined_reference(self._shares(profile))
        if source.clusters is None:
            return reference
        sandwich = profile_reference(replace(source, own_reference=None), profile)
        df = min(reference.df, len(np.unique(source.clusters)) - 1.0)
        ratio = sandwich.ratio if reference.variance_ratio == 1 else max(sandwich.ratio, reference.ratio)
        return replace(
            reference,
            df=df,
            ratio=ratio,
            variance_ratio=ratio,
            notes=tuple(dict.fromkeys(reference.notes + sandwich.notes)),
        )

    def _shares(self, profile: Profile) -> list[Share]:
        product, theta = profile.likelihood, profile.peak_theta
        assert isinstance(product, Product)
        spread = product.basis @ profile.mode.spread
        towards = profile.focus.gradient(theta[None])[0] @ spread / profile.standard_error
        regular = bool(np.isfinite(towards).all()) and profile.peak == profile.anchor
        tangent = spread @ towards if regular else None
        # The fits' leverages are needed only for the residual df of a free dispersion.
        dispersed = any(part.likelihood.structure.dispersion is not None for part in product.parts)
        along = np.c_[spread @ np.nan_to_num(towards), spread[:, profile.mode.flat.shape[1] : None if dispersed else 0]]
        curvatures = np.array(
            [sum_derivatives([part], theta[None], along, 2).hessian[0].diagonal() for part in product.parts]
        )
        sizes = np.array([part.likelihood.counts.sum() for part in product.parts])
        weights = np.maximum(-curvatures[:, 0], 0) if regular else sizes
        most = [part.likelihood.basis.shape[1] for part in product.parts]
        leverages = np.clip((curvatures[:, 1:] / curvatures[:, 1:].sum(axis=0)).sum(axis=1), 0, most)

        # Fits that share a dispersion pool their residuals.
        strata: dict[Hashable, list[int]] = {}
        for number, part in enumerate(product.parts):
            dispersion = part.likelihood.structure.dispersion
            strata.setdefault(("alone", number) if dispersion is None else part.places[dispersion], []).append(number)
        shares = []
        for members in strata.values():
            parts = [product.parts[number] for number in members]
            references = [
                self._own_reference(part, tangent if weights[k] > ROUNDING else None)
                for k, part in zip(members, parts, strict=True)
            ]
            own = weights[members] + TINY
            ratio, variance_ratio = np.average(
                [(each.ratio, each.variance_ratio) for each in references], 0, own
            ).tolist()
            reference = replace(min(references, key=lambda each: each.df), ratio=ratio, variance_ratio=variance_ratio)
            if parts[0].likelihood.structure.dispersion is not None:
                observations = float(sizes[members].sum())
                absorbed = sum(self.sources[part.name].absorbed for part in parts)
                left = max(round(observations - absorbed - max(leverages[members].sum() - 1, 0), 4), 1.0)
                reference = replace(reference, observations=observations, residual_df=left, df=min(left, reference.df))
            shares.append(Share(float(own.sum()), reference))
        return shares

    def _own_reference(self, part: Part, tangent: Array | None) -> ReferenceDistribution:
        """Return a fit's own reference for moves along the tangent, without the allowance for a free dispersion."""
        source = self.sources[part.name]
        plain = source.robust is None and source.clusters is None and source.own_reference is None
        if tangent is None or (
            plain
            and (
                source.likelihood.structure.dispersion is not None
                or not source.likelihood.structure.variance_parameters
            )
        ):
            ratio = source.quasi_scale
            if source.likelihood.structure.dispersion is not None:
                ratio *= excess_variance_of(source.likelihood, modes_of(source.likelihood)[0].theta)
            df = residual_df(source) if source.scale_is_estimated else np.inf
            reference = ReferenceDistribution(df=df, ratio=ratio, variance_ratio=source.quasi_scale)
        else:
            reference = profile_reference(source, self._own_profile(part.name, tangent[part.places]))
            if source.likelihood.structure.dispersion is not None and reference.df == reference.residual_df:
                reference = replace(reference, df=np.inf)
        if reference.variance_ratio != 1 and part.likelihood is not source.likelihood:
            note = f"The fit {part.name!r} keeps its original ratio of variances. Fit again to renew it."
            reference = replace(reference, notes=(*reference.notes, note))
        return reference

    def _own_profile(self, name: Hashable, direction: Array) -> Profile:
        """Return a fit's own profile of the linear focus whose path has this tangent."""
        likelihood = self.sources[name].likelihood
        modes, span = modes_of(likelihood), np.c_[likelihood.basis, likelihood.aliased]
        hessian = likelihood.derivatives(modes[0].theta[None], np.c_[direction, likelihood.basis], 2).hessian[0]
        reach = np.where(norms(span) > 0, norms(span), 1)
        slopes = np.r_[-hessian[0, 1:], np.zeros(likelihood.aliased.shape[1])]
        weights = np.linalg.lstsq(span.T / reach, slopes, rcond=None)[0] / reach
        return Profile(likelihood, LinearFocus(f"the focus in the fit {name!r}", weights), modes)
