"""The trainer's parts, from flat settings."""

import asyncio
from dataclasses import replace

from agentrl.models.hardware import ComputeThread
from agentrl.trainers.algorithm import Overrides, algorithm_named
from agentrl.trainers.demonstrations.selection import Selection, open_demonstrations
from agentrl.trainers.stored_batch import StoredBatch
from agentrl.trainers.torch.backend import TorchBackend


def algorithm_of(settings, **functions):
    kind = algorithm_named(settings.algorithm)
    return kind(config=settings, max_new_tokens=settings.max_new_tokens, overrides=Overrides(**functions))


def torch_backend(policy, settings):
    return TorchBackend.of(policy, settings, algorithm_of(settings).needs())


def imitated_rows(spec):
    return Selection().apply(open_demonstrations(spec, 0))


class RankBackend:
    """Ranks behind the blocking methods of a backend, so that a test can treat them and one process alike."""

    def __init__(self, ranks):
        from agentrl.trainers.torch.rank_learner import RankLearner

        self.ranks, self.learner = ranks, RankLearner(ranks, ComputeThread())
        self.run, self.ready, self.close = ranks.run, ranks.ready, ranks.close
        self.export = self.learner.export

    def save(self, folder):
        self.learner.start_save(folder)()

    def load_model(self, model, settings):
        self.ranks.load_model(str(model), settings, algorithm_of(settings).needs())

    def logprobs(self, segments, reference=False):
        return asyncio.run(self.learner.logprobs(StoredBatch.of(segments), reference))

    def logprobs_and_values(self, segments):
        return asyncio.run(self.learner.logprobs_and_values(StoredBatch.of(segments)))

    def accumulate(self, batch, loss):
        self._on_shares(batch, lambda backend, part: backend.accumulate(part, loss))

    def scale_accumulated(self, factor):
        asyncio.run(self.learner.scale_accumulated(factor))

    def update(self, batch, loss):
        return self._on_shares(batch, lambda backend, part: backend.update(part, loss))

    def _on_shares(self, batch, job):
        """The batch is in no store, so its shares go to the ranks by value."""
        from agentrl.trainers.torch.rank_learner import token_places

        stored, parts = StoredBatch.of(batch.segments), []
        for share in self.learner.shares(stored):
            places = token_places(stored, share)
            columns = {name: column[places] for name, column in batch.columns.items()}
            segments = [batch.segments[index] for index in share]
            parts.append(replace(batch, segments=segments, columns=columns, weights=batch.weights[places]))
        return self.ranks.run_on_batch(job, parts)[0]

    def weights(self):
        return asyncio.run(self.learner.weights())

    def load(self, folder):
        asyncio.run(self.learner.load(folder))

    def offload(self):
        asyncio.run(self.learner.offload())
