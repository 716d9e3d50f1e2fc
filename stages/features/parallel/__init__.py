"""Having several workers compute one call together.

The worker that holds the samples is the *leader*. Its *peers* have the same weights and keep
nothing between two calls, so any call can have another team.

`tokens` splits a transformer's tokens among a team, by a plan that `planning` finds by trying, and
`attention` exchanges what each member needs of the others' tokens. `peers` forms the teams, and
`links` carries their tensors. `groups` can also play a whole team within one thread, for checks.
"""
