"""Maximising a likelihood, freely or with the focus held at one position.

==================  ==================================================================================
`trust_region`      One maximum, from one start. Every hard case ends here
`newton`            Newton's method on many problems at once: positions, starts or simulated data sets
`safeguarded`       It from poor starts, and at bounds, singular covariances and infinity, with up to two foci held
`batch`             It at many positions of the focus, for a profile
`elimination`       Newton's method with a large factor's levels swept out
`least_squares`     The closed form for a linear focus in a normal linear model
`continuation`      One branch of constrained maxima, each solved from its neighbours
`envelope`          The highest of several branches
`multistart`        The search from several starts, for the distinct maxima
`modes`             It for a model, with the focus free or held
`geometry`          Linear constraints, and projection on a level set of the focus
`cholesky`          Coordinates for covariance matrices
`search_scale`      Coordinates for dispersions, and for other parameters whose ridges are curved
`subspace`          Coordinates on a level set, for a surface's slices
`nonsmooth`         Searches for likelihoods with kinks or steps
`black_box_modes`   The maxima of a user's own function, each approached by `bhhh`
`black_box_scale`   Its scale, aliases and smoothness at one of them
==================  ==================================================================================

Four words recur. A *level* is the set of parameters at which the focus has one position. A *natural* length is
measured along the likelihood's `basis`, where 1 is about a standard error. A *frame* is a matrix that turns that
basis into one along which the observed information is the identity. A *branch*, or ridge, is a path of local
maxima, one on each level.
"""
