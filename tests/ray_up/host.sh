#!/usr/bin/env bash
# The first process of one test host, in namespaces of its own: NAME ADDRESS FOLDER CHECKOUT
set -euo pipefail
name=$1 address=$2 folder=$3 checkout=$4

hostname "$name"
printf '127.0.0.1 localhost\n%s %s\n' "$address" "$name" > "$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
mkdir /run/sshd /run/host /run/wheels
mount --bind "$folder" /run/host
mount --bind "$checkout/dist/wheels" /run/wheels
# No disk is shared: not the checkout, the home folder or /tmp.
mount -t tmpfs none "$checkout"
mount --bind /run/host/home /root
mount --bind /run/host/tmp /tmp

touch /run/host/waiting
until ip link show eth0 &> /dev/null; do sleep 0.1; done
ip address add "$address/24" dev eth0
ip link set eth0 up
ip link set lo up
/usr/sbin/sshd -D -e -f /dev/null -h /run/host/key -o StrictModes=no -o UsePAM=yes &
wait
