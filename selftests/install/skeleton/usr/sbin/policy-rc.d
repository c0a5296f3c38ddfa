#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Packages may start their services in a guest, but not in a chroot.
[ -d /run/systemd/system ] || exit 101
