#!/busybox sh
# A guest's first process. The kernel passes it $name and $address; /settings has the rest.
set -e
/busybox mkdir -p /bin /proc /machine /layers /memory /root
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin
. /settings
for module in /modules/*; do insmod "$module"; done

share() {
    mkdir -p "$2"
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
}

# Debian 13 lies over the machine's own root, whose Python then runs on the newer libraries.
share machine /machine ro,cache=loose
lower=/machine
for layer in $layers; do
    share "$layer" "/layers/$layer" ro,cache=loose
    lower="/layers/$layer:$lower"
done
mount -t tmpfs tmpfs /memory
mkdir /memory/upper /memory/work
mount -t overlay -o "lowerdir=$lower,upperdir=/memory/upper,workdir=/memory/work" overlay /root
[ -z "$system_python" ] || ln -sf "$system_python" /root/usr/bin/python3
share modules "/root/usr/lib/modules/$(uname -r)" ro,cache=loose

# The checkout is not cached, so that an edit shows at once. Its Python may lie within it, and is.
share checkout "/root$checkout" ro,cache=mmap
share python "/root$python" ro,cache=loose
share exchange "/root$exchange" rw,cache=none

mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t cgroup2 cgroup2 /root/sys/fs/cgroup
mount -t devtmpfs devtmpfs /root/dev
mkdir /root/dev/pts /root/dev/shm
mount -t devpts devpts /root/dev/pts
mount -t tmpfs tmpfs /root/dev/shm
ln -s /proc/self/fd /root/dev/fd
mount -t tmpfs -o mode=755 tmpfs /root/run
mkdir /root/run/lock
cp /busybox /root/usr/bin/busybox
# The kernel loads modules on demand from this root, not from the one that is left behind.
echo /usr/sbin/modprobe >/proc/sys/kernel/modprobe

hostname "$name"
ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up

export PATH="$python/bin:/usr/sbin:/usr/bin" PYTHONPATH="$checkout" PYTHONDONTWRITEBYTECODE=1 HOME=/root LC_ALL=C.UTF-8
# A shell stays the first process, because it reaps orphans. If the server ends, so does the guest.
exec switch_root /root /bin/sh -c 'mount --make-rshared /; python -S -m testbed.guests.inside; busybox poweroff -f'
