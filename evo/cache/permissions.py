"""Checks that no other user can have written or can replace a folder. For POSIX systems."""

import grp
import os
import pwd
import stat
from pathlib import Path


def is_safe_place(folder: Path) -> bool:
    """Whether no other user can add to a folder, or put another in its place. A link is not."""
    try:
        # In a sticky folder such as /tmp, users cannot rename what is not theirs.
        above = (parent.stat() for parent in folder.parents)
        return _is_write_protected(folder.lstat()) and all(
            _is_write_protected(status)
            or (_is_trusted_owner(status) and status.st_mode & stat.S_ISVTX)
            for status in above
        )
    except OSError:
        return False


def is_private(folder: Path) -> bool:
    """Whether no other user can change a folder or anything in it. Any link makes this false."""
    statuses = (path.lstat() for path in (folder, *folder.rglob("*")))
    return all(
        _is_write_protected(status) and not stat.S_ISLNK(status.st_mode) for status in statuses
    )


def make_private(folder: Path) -> None:
    """Let others read a folder and what is in it, but not write, whatever the umask allowed."""
    for path in *folder.rglob("*"), folder:
        path.chmod(path.stat().st_mode & ~(stat.S_IWGRP | stat.S_IWOTH))
    folder.chmod(0o755)


def _is_write_protected(status: os.stat_result) -> bool:
    group_can_write = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return _is_trusted_owner(status) and not group_can_write and not status.st_mode & stat.S_IWOTH


def _is_trusted_owner(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid())


def _is_own_group(group_id: int) -> bool:
    """Whether a group holds only this user. Many systems let such a group write by default."""
    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return user.pw_uid != 0 and group.gr_name == user.pw_name and {*group.gr_mem} <= {user.pw_name}
