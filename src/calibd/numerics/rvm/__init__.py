"""The kernel-optimised relevance vector machine (KO-RVM), which fits a spectrum with few Gaussians.

The modules use the notation of the paper. The spectrum t(x) is Φw plus white noise of variance σ².
Column m of Φ is the basis function exp(−(x − cₘ)²/bₘ²), and weight m has a zero-mean Gaussian prior
of precision αₘ, with A = diag(α). The posterior of w is N(μ, Σ), and L is the log marginal
likelihood.

References
----------
Zhong, Shen, Mao and Yu, Spectroscopy and Spectral Analysis 36, 3857 (2016).
"""
