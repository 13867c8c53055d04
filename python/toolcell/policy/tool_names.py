"""Guess from its name whether a tool only reads. The guess is a suggestion and decides no call."""

import re

from toolcell.policy.model import name_words


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# `query` is absent, since such a tool often runs any SQL.
_READ_VERBS = _words("""
    browse compare count describe diff fetch find get grep inspect list lookup ls peek read
    retrieve search show view
""")
# These tell of a read only at the end of a name: `git_log`, but not `log_event`.
_READ_NOUNS = _words("""
    blame details exists history info log logs metadata schema screenshot snapshot stat stats
    status summary tree whoami
""")
# What may come before such a noun. Any other word might be a verb, as in `fix_schema`.
_SUBJECTS = _words("""
    account api app browser channel cluster container conversations database db device directory
    docker file git index issue job mcp node page pod project repo server service session system
    table take task user workspace
""")
# At the end of a name these may be nouns: `issues_list` reads, but `join_list` does not.
_READ_VERBS_OR_NOUNS = _words("list view")
_WRITE_VERBS = _words("""
    abort accept ack acknowledge activate add adjust alter append apply approve assign attach ban
    cancel checkout claim clean cleanup clear click clone close confirm consume create deactivate
    decrement del delete dequeue destroy detach disable discard dismiss dispatch drop edit enable
    enqueue erase evict exec execute expire flush generate increment init insert install invalidate
    invite invoke kill make mark migrate modify move mutate overwrite patch pause pay persist pop
    provision prune publish purge put reboot redact refresh regenerate register reject remove
    rename renew reopen replace reset restart restore resume revert revoke rm rollback rotate save
    send set submit subscribe suspend switch sync terminate toggle trash truncate unassign unblock
    undo uninstall unlink unlock unpublish unset unsubscribe update upload upsert wipe withdraw
    write
""")
# After a reading verb these are nouns: `get_commit`, but not `commit_diff` or `post_status`.
_VERBS_OR_NOUNS = _words("""
    archive block book build buy call change charge comment commit copy deploy download export
    flag follow fork grant import label link lock log merge new open order pin post pull push
    record refund release reply report resolve run schedule sell share sign start stop store tag
    transfer trigger
""")
_CONJUNCTIONS = re.compile(r"\b(?:and|or|then)\b")


def is_named_like_read(name: str) -> bool:
    """Whether a name, in any case style and with any prefix, tells of reading and nothing else."""
    # A letter from another alphabet could hide a writing verb.
    if not name.isascii():
        return False
    words = " ".join(name_words(re.sub(r"[&+]", " and ", name)))
    if "git fetch" in words:  # It changes the local repository.
        return False
    return all(_reads(part.split()) for part in _CONJUNCTIONS.split(words))


def _reads(words: list[str]) -> bool:
    if not words or not _WRITE_VERBS.isdisjoint(words):
        return False
    for before, word in zip(["", *words], words, strict=False):
        if word in _READ_VERBS:
            may_be_noun = word in _READ_VERBS_OR_NOUNS and before and word == words[-1]
            return not may_be_noun or before in _SUBJECTS or re.search("[^s]s$", before) is not None
        forms = {word, re.sub("^(?:re|un)", "", word)} - _READ_NOUNS.intersection(words[-1:])
        if forms & _VERBS_OR_NOUNS or forms & _WRITE_VERBS:
            return False
    return words[-1] in _READ_NOUNS and _SUBJECTS.issuperset(words[:-1])
