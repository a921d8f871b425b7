package ns

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/policy"
)

// literalAddresses returns the addresses outside 127/8 that grants name. A
// command dials those without asking for a name, so its loopback must have them.
func literalAddresses(grants []*policy.Grant) (addresses []netip.Addr) {
	for _, g := range grants {
		for _, dest := range g.Dests {
			if addr, err := netip.ParseAddr(dest.Host); err == nil && !addr.IsLoopback() {
				addresses = append(addresses, addr)
			}
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses)
}

// addAddresses puts addresses on the loopback of the sandbox whose init is pid.
func addAddresses(pid int, addresses []netip.Addr) error {
	if len(addresses) == 0 {
		return nil
	}
	type opened struct {
		fd  int
		err error
	}
	result := make(chan opened)
	go func() {
		// Never unlocked: the thread ends with this goroutine, in the sandbox's network.
		runtime.LockOSThread()
		process, err := unix.PidfdOpen(pid, 0)
		if err == nil {
			err = unix.Setns(process, unix.CLONE_NEWNET)
			unix.Close(process)
		}
		fd := -1
		if err == nil {
			fd, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		}
		result <- opened{fd, err}
	}()
	socket := <-result
	if socket.err != nil {
		return fmt.Errorf("enter the sandbox's network: %w", socket.err)
	}
	defer unix.Close(socket.fd)
	for i, addr := range addresses {
		alias, err := unix.NewIfreq(fmt.Sprint("lo:", i+2))
		if err != nil {
			return err
		}
		// The address comes with its class's mask, and on loopback all of that is local.
		if err := errors.Join(
			alias.SetInet4Addr(addr.AsSlice()), unix.IoctlIfreq(socket.fd, unix.SIOCSIFADDR, alias),
			alias.SetInet4Addr([]byte{255, 255, 255, 255}), unix.IoctlIfreq(socket.fd, unix.SIOCSIFNETMASK, alias),
		); err != nil {
			return err
		}
	}
	return nil
}
