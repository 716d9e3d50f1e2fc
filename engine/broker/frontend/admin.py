"""Passing an admin's command to the engines that it concerns."""

import asyncio
import itertools
import secrets
from typing import Any

from engine.broker.frontend.registry import Peer, Registry
from engine.broker.frontend.runner import BrokerRunner
from engine.broker.transport.connection import Connection
from engine.broker.transport.messages import Answer, Instruction, LoraTrial
from engine.broker.transport.session import Away, Refused
from engine.errors import JobError, invalid
from engine.models.commands import Command, LoraFile
from engine.requests.adapters import OwnLora
from engine.requests.catalog import State


class AdminRelay:
    """Sends an admin's command to engines, and owns the wait for their answers.

    It runs on the front end's event loop.
    """

    def __init__(
        self, registry: Registry, runner: BrokerRunner, connection: Connection, max_mb: int
    ) -> None:
        self._registry, self._runner = registry, runner
        self._connection = connection
        self._max_mb = max_mb
        self._answers: dict[str, Answer | None] = {}

    def on_answer(self, answer: Answer) -> None:
        if answer.id in self._answers:
            self._answers[answer.id] = answer
            self._registry.changes.announce()

    async def relay(self, command: Command, upload: LoraFile | None) -> dict[str, Any] | None:
        """Give the body of the answer, or None if the caller is to answer with `/status`."""
        registry, removing = self._registry, command.action == "remove_model"
        await registry.refresh()
        if command.action not in ("add_model", "drain"):
            command = command.model_copy(update={"model": registry.find(command.model).name})
        peers = self._concerned(command)
        if not (peers or removing):
            raise JobError("unavailable", "no engine is there for this; see /status")
        data = await self._read(upload) if upload else b""
        orders = [
            (p, Instruction(id=secrets.token_hex(8), command=command, data=data)) for p in peers
        ]
        if _replaces(command):
            answers = await self._ask_in_turn(orders)
        else:
            answers = await asyncio.gather(*itertools.starmap(self._ask, orders))
        await registry.refresh()
        for peer, answer in zip(peers, answers, strict=False):
            if problem := answer.error:
                where = f" (on {peer.id}; see /status for the others)" if len(peers) > 1 else ""
                raise JobError(problem.code, problem.message + where, problem.param)
        states = {peer.heartbeat.models.get(str(command.model)) for peer in registry.peers.values()}
        if removing and command.model and not states & {State.LOADING, State.READY}:
            await registry.forget(command.model)
            self._runner.fail_waiting(command.model)
        return answers[0].body if "lora" in command.action else None

    async def try_lora(self, tenant: str, lora: OwnLora) -> list[str]:
        able = [p for p in self._registry.peers.values() if lora.model in p.heartbeat.serving]
        if not able:
            raise JobError("unavailable", "no engine is there to try the LoRA", retry_after=5)
        results = self._runner.outbox.results.name
        trial = LoraTrial(id=secrets.token_hex(8), tenant=tenant, lora=lora, reply_to=results)
        if (answer := await self._ask(secrets.choice(able), trial)).error:
            raise answer.error.as_error()
        return list(answer.body["warnings"])

    async def _ask_in_turn(self, orders: list[tuple[Peer, Instruction]]) -> list[Answer]:
        """The other engines serve meanwhile, and none follows one that has failed."""
        answers = []
        for peer, instruction in orders:
            answers.append(await self._ask(peer, instruction))
            if answers[-1].error:
                break
        return answers

    def _concerned(self, command: Command) -> list[Peer]:
        engines = self._registry.peers.values()
        peers = [peer for peer in engines if command.engine in (None, peer.id)]
        if command.engine and not peers:
            raise JobError("not_found", "engine: there is none with this id; see /status", "engine")
        if _replaces(command):
            return [peer for peer in peers if command.name in peer.models] or peers
        if command.action != "drain":
            return [peer for peer in peers if command.model in (None, *peer.models)]
        holders = [peer for peer in peers if peer.has_worker(command.name)]
        if len(holders) > 1:
            raise invalid("engine", "is needed, as several have a worker with this id")
        return holders or peers[:1]

    async def _read(self, upload: LoraFile) -> bytes:
        data = bytearray()
        async for chunk in upload.chunks:
            data += chunk
            upload.check(len(data))
            if len(data) > self._max_mb * 2**20:
                problem = f"{self._max_mb} MB can cross the broker (--max-upload-mb); give a path"
                raise JobError("too_large", problem)
        return bytes(data)

    async def _ask(self, peer: Peer, instruction: Instruction | LoraTrial) -> Answer:
        peers = self._registry.peers
        self._answers[instruction.id] = None
        try:
            if session := self._connection.session:
                await session.tell(instruction, f"{Instruction.type}.{peer.id}")
                await self._registry.changes.until(
                    lambda: self._answers[instruction.id] or peers.get(peer.id) is not peer
                )
        except (Away, Refused):
            pass
        finally:
            answer = self._answers.pop(instruction.id)
        if not answer:
            raise JobError("unavailable", f"{peer.id} went away before it answered; see /status")
        return answer


def _replaces(command: Command) -> bool:
    return command.action == "add_model" and command.fields.get("replace") is True
