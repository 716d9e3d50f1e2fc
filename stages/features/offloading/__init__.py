"""Running a model whose weights do not all fit its device.

Every weight has a home on the host (`host`), in pinned memory or in a mapped file. The weights are
divided into blocks (`blocks`), and `offloader` decides which of those are on the device. It keeps
as many as fit, and streams the others through a window, ahead of their use.

No hook tells it what runs. A layer's table of parameters does, whenever a weight is looked up in
it, much as a page fault tells a kernel. So a weight is there however the model reaches it, an
error leaves nothing half done, and LoRAs, step caches and compiled blocks need no hooks of ours.

On a CPU the device is the process's resident memory, and the host is the mapped files.
`spreading` puts some of a denoiser's blocks on further GPUs for good.
"""
