"""Stages that share their calls over real sockets and links, as threads of this process."""

from contextlib import ExitStack, contextmanager

from stages.features.parallel.peers import Loan, Peers


class Workers:
    """The first of the stages leads."""

    def __init__(self, folder, stages):
        self.folder = folder
        self.stages, self.leader = stages, stages[0]
        self.models = [stage.runner.model for stage in stages]
        self.busy = set()

    def lend(self, count, insists=True):
        addresses = tuple(model.peers.address for model in self.models[1 : 1 + count])
        self.models[0].peers.loan = Loan(addresses, insists)
        return self.models[0].peers.loan


@contextmanager
def workers(stage, folder, count, **options):
    made = Workers(folder, [stage(folder, **options) for _ in range(count)])
    with ExitStack() as stack:
        for number, model in enumerate(made.models):
            model.peers = Peers(
                model.device,
                lambda _, number=number: number not in made.busy,
                lambda _, part, model=model: part(model),
            )
            stack.callback(model.peers.close)
        yield made
