"""Takes one invocation from its name to its answer. Every tool call passes `Door.handle`."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import msgspec

from toolcell.broker import questions
from toolcell.broker.errand import Ended, Errand
from toolcell.broker.flows import Flows
from toolcell.broker.journal import Entry, Journal
from toolcell.broker.ledger import Ledger
from toolcell.broker.scrubbing import given_secrets, note_secrets, scrub
from toolcell.broker.sending import Sender
from toolcell.catalog import BadArguments, NoSuchTool, Tool, paging
from toolcell.contract import Call, Error, Pending
from toolcell.engines.base import Invocation
from toolcell.limits import KIB
from toolcell.policy import CLIENT, Bound, Denied, Verdict, bind, decide
from toolcell.record import Approval, digest
from toolcell.store import StoreError
from toolcell.upstream import Reply, UpstreamError, decode_text

PLACEHOLDER = "<planned write: a dry run has no result for it>"
NEEDS_RESULT = "The script needs the result of a planned write, and a dry run does not send it."
_RECORDED = 8 * KIB
_MESSAGE = 2 * KIB
_CLIENT_WAIT = 3600.0

Arguments = tuple[list[Any], dict[str, Any]]
_split_page = msgspec.json.Decoder(tuple[msgspec.Raw, dict[str, Any] | None]).decode


class Held(Exception):
    """A write that must wait until the script has again reached those it made before."""


class Door:
    """Fills in journal entries. `may_write` says whether new writes may go yet."""

    def __init__(
        self, errand: Errand, journal: Journal, ledger: Ledger, may_write: Callable[[], bool]
    ) -> None:
        self._errand = errand
        self._journal = journal
        self._ledger = ledger
        self._may_write = may_write
        self._secrets = given_secrets(errand.policy, journal.request.inputs)
        self._flows = Flows(errand, journal)
        self._sender = Sender(errand, journal)

    def without_secrets(self, value: Any) -> Any:
        """Less the servers' credentials and the secret inputs, as a call is recorded."""
        return scrub(value, self._secrets)

    async def handle(self, entry: Entry, asked: Invocation, given: Arguments) -> None:
        """Leave `entry` done or pending. Raises Held or Ended."""
        try:
            if entry.call is None:
                entry.value = await questions.answer(self._errand, self._flows, asked.name, *given)
                entry.state = "done"
            else:
                await self._call(entry, entry.call, asked, given)
        except Denied as error:
            self._ledger.release(entry)
            fail(entry, "denied", str(error))
        except NoSuchTool as error:
            fail(entry, "denied" if error.cause == "denied" else "error", str(error), error.hint)
        except BadArguments as error:
            fail(entry, "error", str(error), error.hint)
        except (UpstreamError, paging.PagingError, questions.BadQuestion) as error:
            fail(entry, "error", str(error))
        except StoreError:
            fail(entry, "denied", "the store is unavailable, so this cannot be accounted for")
        finally:
            # Only what the limit on writes has counted is recorded at any size.
            counted = entry.sent or entry.planned is not None or entry.pending
            size, call = len(asked.arguments), entry.call
            if call and size > _RECORDED and not (counted and call.access == "write"):
                call.arguments = {"…": f"{size:,} characters, too many to record"}

    async def _resolve(self, asked: Invocation, call: Call) -> Tool:
        errand = self._errand
        try:
            return errand.catalog().resolve(asked.via, asked.name)
        except NoSuchTool as error:
            named = error.server[:100], error.tool[:200]
            if rule := errand.policy.rule(*named):
                call.access = rule.access
            call.server, call.tool = self.without_secrets(named)
            if error.cause != "down":
                raise
            server = error.server
        await errand.upstreams.connect(server, tenant=errand.grant.tenant)
        return errand.catalog().resolve(asked.via, asked.name)

    async def _call(self, entry: Entry, call: Call, asked: Invocation, given: Arguments) -> None:
        # First, so that a call which fails its checks does not leave its secrets in the script.
        note_secrets(self._journal.hidden, self._errand.policy.redacted({"": given})[1])
        approval = self._errand.approvals.get(call.call_id)
        if approval and approval.state == "refused":
            raise Denied(f"the approver refused it: {approval.reason or 'no reason was given'}")
        tool = await self._resolve(asked, call)
        call.server, call.tool, call.access = tool.server, tool.name, tool.rule.access
        if call.access == "write" and not self._may_write():
            raise Held
        if self._journal.request.mode == "dry_run" and PLACEHOLDER in asked.arguments:
            raise Ended(Error("unsupported", NEEDS_RESULT, entry.line))

        args, kwargs = given
        options: dict[str, Any] = {}
        if asked.paged:
            kwargs, options = paging.split_options(tool, kwargs)
        arguments = tool.arguments(args, kwargs)
        self._show(call, arguments)
        bound = self._bind(entry, tool, arguments)
        if tool.rule.bind_arguments:
            self._show(call, bound.arguments)

        if entry.pending and entry.pending.reason == "client":
            reply = self._ask_client(entry, call, bound)
        else:
            reply = await self._decide_and_send(entry, call, tool, bound)
        if reply is None:
            return
        entry.pending = None
        if reply.error is not None:
            call.status, call.reason = "error", None
            entry.state, entry.error, entry.message = "done", "ToolError", reply.error[:_MESSAGE]
            return
        call.status, call.reason = "ok", None
        entry.value = self._read(call, tool, arguments, reply.value, options, paged=asked.paged)
        # The script may yet fail on this page, and a write must not have gone ahead of that.
        entry.state, entry.read_ahead = "done", asked.paged and call.access == "read"

    def _show(self, call: Call, arguments: dict[str, Any]) -> None:
        shown, hidden = self._errand.policy.redacted(arguments)
        call.arguments = self.without_secrets(shown)
        note_secrets(self._journal.hidden, hidden)

    def _bind(self, entry: Entry, tool: Tool, arguments: dict[str, Any]) -> Bound:
        errand, repeats = self._errand, self._journal.repeats
        if not entry.write_key:
            # From what is sent and not from when, so that a dry run and its apply agree.
            same = digest(errand.origin, tool.server, tool.name, arguments)
            repeats[same] = repeats.get(same, 0) + 1
            entry.write_key = digest(same, repeats[same])[:32]
        return bind(
            errand.policy,
            tool.rule,
            tool.spec,
            arguments,
            grant=errand.grant,
            session=self._journal.request.session,
            key=entry.write_key,
        )

    async def _decide_and_send(
        self, entry: Entry, call: Call, tool: Tool, bound: Bound
    ) -> Reply | None:
        errand, journal = self._errand, self._journal
        approval = errand.approvals.get(call.call_id)
        sources = await self._flows.sources_for(tool.server, tool.name)
        self._ledger.release(entry)
        verdict = decide(
            errand.policy,
            tool.rule,
            bound.arguments,
            mode=journal.request.mode or "read",
            counts=journal.counts,
            sources=sources,
        )
        if verdict.action == "deny":
            raise Denied(verdict.reason)
        self._ledger.reserve(entry, call, tool)

        write = call.access == "write"
        if write and journal.plan is not None:
            verdict = Verdict("approve", "the dry run did not plan this write")
        # A call that was once put to an approver waits for them, even if the policy has relaxed.
        approved = verdict.action == "approve" or approval is not None
        if approved or write:
            server = errand.policy.servers.get(tool.server)
            target = server.address if server else CLIENT
            entry.digest = digest(target, tool.name, bound.arguments, bound.headers)
        if write and journal.request.mode == "dry_run":
            call.status, call.reason, entry.planned = "planned", None, bound.arguments
            entry.state, entry.value = "done", msgspec.json.encode(PLACEHOLDER)
            return None
        if approved and not await self._is_approved(entry, call, approval):
            call.reason = verdict.reason or call.reason
            self._suspend(entry, call, bound, "approval", confirm=verdict.user_may_confirm)
            return None

        entry.pending = None
        if errand.policy.flows:
            await self._flows.mark(errand.policy.flow_sources(tool.server, tool.name))
        if tool.server == CLIENT:
            await self._sender.intend(entry, call, tool, approved=approved)
            self._suspend(entry, call, bound, "client")
            return None
        return await self._sender.send(entry, call, tool, bound, approved=approved)

    async def _is_approved(self, entry: Entry, call: Call, approval: Approval | None) -> bool:
        if approval is not None:
            if approval.digest != entry.digest:
                raise Denied("its server or arguments have changed since it was put to an approver")
            return approval.state != "waiting"
        plan = self._journal.plan
        if not plan or entry.digest not in plan:
            return False
        plan.remove(entry.digest)
        tenure, now = self._errand.tenure, datetime.now(UTC)
        given = Approval(
            call_id=call.call_id,
            digest=entry.digest,
            state="approved",
            expires_at=now + timedelta(seconds=self._errand.policy.approval_ttl),
            decided_by=self._journal.applier,
            decided_at=now,
            reason=f"planned by {self._errand.origin}",
        )
        await tenure.store.allow(await tenure.require(), given)
        return True

    def _suspend(
        self,
        entry: Entry,
        call: Call,
        bound: Bound,
        reason: Literal["approval", "client"],
        *,
        confirm: bool = False,
    ) -> None:
        wait = self._errand.policy.approval_ttl
        wait = min(wait, _CLIENT_WAIT) if reason == "client" else wait
        expires_at = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=wait + 1)
        entry.state, call.status = "pending", "pending"
        entry.pending = Pending(
            call_id=call.call_id,
            reason=reason,
            server=call.server,
            tool=call.tool,
            arguments=bound.arguments,
            expires_at=entry.pending.expires_at if entry.pending else expires_at,
            line=call.line,
            user_may_confirm=confirm,
        )

    def _ask_client(self, entry: Entry, call: Call, bound: Bound) -> Reply | None:
        if call.server != CLIENT:
            raise Denied("the name now belongs to another tool than the client's")
        if (text := self._errand.answers.get(call.call_id)) is not None:
            return Reply(decode_text(text), None)
        self._suspend(entry, call, bound, "client")
        return None

    def _read(
        self,
        call: Call,
        tool: Tool,
        arguments: dict[str, Any],
        value: bytes,
        options: dict[str, Any],
        *,
        paged: bool,
    ) -> bytes:
        self._ledger.count_bytes(call, len(value))
        found = paging.survey(tool, arguments, value)
        self._ledger.count_rows(call, found.rows, page=paged or found.is_page)
        following = found.following or ({} if found.more else None)
        if paged:
            value = paging.turn_page(tool, arguments, value, options)
            if keywords := _split_page(value)[1]:
                with contextlib.suppress(BadArguments):  # The next call will say so.
                    following = tool.arguments([], paging.split_options(tool, keywords)[0])
        self._ledger.note_paging(call, arguments, following)
        return value


def fail(
    entry: Entry, status: Literal["denied", "error"], reason: str, hint: str | None = None
) -> None:
    """Answer with an error that the script can catch."""
    entry.state, entry.pending, entry.hint = "done", None, hint and hint[:_MESSAGE]
    entry.error = "ToolDenied" if status == "denied" else "ToolError"
    entry.message = reason = reason[:_MESSAGE]
    if call := entry.call:
        if status == "denied" and call.tool not in reason:
            entry.message = f"{call.server}.{call.tool}: {reason}"
        if not (entry.sent and call.status == "ok"):
            call.status, call.reason = status, reason[:300]
