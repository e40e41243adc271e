# Sourced by wheels, in-root and boards: the architectures, and where their files are kept.

work=${RAYLITE_PLATFORMS_DIR:-$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/build/platforms}

# Sets $arch as wheels name it, $debian as Debian does, $triplet, and $qemu if it needs that.
choose_arch() {
    case $1 in
    x86_64) arch=x86_64 debian=amd64 triplet=x86_64-linux-gnu qemu= ;;
    i686) arch=i686 debian=i386 triplet=i686-linux-gnu qemu= ;;
    aarch64) arch=aarch64 debian=arm64 triplet=aarch64-linux-gnu qemu=aarch64 ;;
    armv7 | armv7l) arch=armv7l debian=armhf triplet=arm-linux-gnueabihf qemu=arm ;;
    *)
        echo "Unknown architecture '$1'. Choose from x86_64, i686, aarch64 and armv7l." >&2
        exit 2
        ;;
    esac
    sysroot=$work/roots/$arch
}
