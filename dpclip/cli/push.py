"""`dpclip push`"""

import argparse

from dpclip.cli.command import Command, Report


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN/model", help="a run's model folder, or one from `dpclip export`")
    parser.add_argument("--repo", required=True, metavar="ID", help="the Hub id to push to, such as my-org/my-model")
    parser.add_argument("--public", action="store_true", help="create a public repository, or push to one")
    parser.add_argument("--dry-run", action="store_true", help="verify and list the files, and contact no one")


def _push(arguments: argparse.Namespace) -> Report:
    from dpclip.release.push import push

    return push(arguments.folder, arguments.repo, public=arguments.public, dry_run=arguments.dry_run)


COMMAND = Command("push", "Verify a release and push it to the Hub, privately by default.", _add_arguments, _push)
