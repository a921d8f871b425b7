package ns

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// addLoopbackAddress raises loopback in a new namespace, while the process
// still has capabilities there. With no address but 127.0.0.1, glibc takes the
// host to have no IPv4, and lookups with AI_ADDRCONFIG fail.
func addLoopbackAddress() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	lo, loErr := unix.NewIfreq("lo")
	alias, aliasErr := unix.NewIfreq("lo:1")
	if err := errors.Join(loErr, aliasErr); err != nil {
		return err
	}
	lo.SetUint16(unix.IFF_UP)
	return errors.Join(
		unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, lo),
		alias.SetInet4Addr([]byte{127, 0, 0, 2}),
		unix.IoctlIfreq(fd, unix.SIOCSIFADDR, alias),
	)
}

// listen makes a socket in the sandbox's network for the keeper to serve.
func listen(a Address) (*os.File, error) {
	kind, known := map[string]int{"tcp": unix.SOCK_STREAM, "udp": unix.SOCK_DGRAM}[a.Network]
	address, err := netip.ParseAddrPort(a.Address)
	if !known || err != nil || !address.Addr().Is4() {
		return nil, fmt.Errorf("cannot listen on %v", a)
	}
	fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = unix.Bind(fd, &unix.SockaddrInet4{Addr: address.Addr().As4(), Port: int(address.Port())})
	if err == nil && kind == unix.SOCK_STREAM {
		err = unix.Listen(fd, 1024)
	}
	return os.NewFile(uintptr(fd), a.Address), err
}
