"""Builds what the sign-in file asks for. A hub without one never imports this, nor the libraries behind it."""

from contextlib import AsyncExitStack
from pathlib import Path

from bedkeeper_common.database import Database
from bedkeeper_identity.sign_in import settings
from bedkeeper_identity.sign_in.ci import CiJobs
from bedkeeper_identity.sign_in.issuer import Issuer, tls_context
from bedkeeper_identity.sign_in.people import People
from bedkeeper_identity.sign_in.provider import Provider
from bedkeeper_identity.sign_in.rpc import SignInServicer


def servicer_for(file: Path, database: Database, stack: AsyncExitStack) -> SignInServicer:
    read = settings.read(file)
    tls = tls_context(read.ca and file.parent / read.ca)
    issuers = {rule.issuer: Issuer(rule.issuer, tls) for rule in read.ci.values()}
    people = None
    if read.provider:
        provider = Provider(read.provider, Issuer(read.provider.issuer, tls))
        people = People(database, provider, {rule.user for rule in read.ci.values()})
        stack.push_async_callback(people.calls.finish)
    ci_jobs = CiJobs(database, read.ci, issuers) if read.ci else None
    return SignInServicer(database, people, ci_jobs, read.token_lifetime)
