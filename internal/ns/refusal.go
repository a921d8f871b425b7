package ns

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
)

const (
	containerCure = "in a container, give it CAP_SYS_ADMIN and unconfined seccomp, AppArmor and system paths, or run it with --privileged"
	cgroupCure    = "run the daemon in a delegated cgroup, as the packaged service and 'systemd-run --user --scope -p Delegate=yes' do"
)

func sysctlIs(name, value string) bool {
	data, _ := os.ReadFile("/proc/sys/" + name)
	return strings.TrimSpace(string(data)) == value
}

// appArmorRestricts reports whether AppArmor takes away the capabilities of every
// unprivileged user namespace, or confines this process with a profile.
func appArmorRestricts() bool {
	label, _ := os.ReadFile("/proc/self/attr/apparmor/current")
	return sysctlIs("kernel/apparmor_restrict_unprivileged_userns", "1") || strings.Contains(string(label), "(enforce)")
}

// noNamespaces explains a failure to make namespaces, or to act in them.
func noNamespaces(err error) error {
	cure := containerCure + "; elsewhere, run the daemon with sudo"
	switch {
	case errors.Is(err, unix.EACCES) || !account.Privileged() && appArmorRestricts():
		cure = "AppArmor may restrict them, as on Ubuntu 24.04: install the package, which ships the profile /etc/apparmor.d/abadge-sandbox, or run the daemon with sudo"
	case sysctlIs("kernel/unprivileged_userns_clone", "0"):
		cure = "set the sysctl kernel.unprivileged_userns_clone=1, or run the daemon with sudo"
	case errors.Is(err, unix.ENOSPC) || sysctlIs("user/max_user_namespaces", "0"):
		cure = "raise the sysctl user.max_user_namespaces"
	case errors.Is(err, unix.ENOSYS):
		cure = "use Linux 5.19 or later"
	}
	return &Error{Public: "this host does not let the daemon use namespaces; " + cure, Detail: err.Error()}
}

// noSandbox explains a failure of libcontainer's, which comes as text.
func noSandbox(err error) error {
	switch text := err.Error(); {
	case strings.Contains(text, "no space left") && strings.Contains(text, "unshare"):
		return noNamespaces(errors.Join(unix.ENOSPC, err))
	case strings.Contains(text, "not permitted"):
		return noNamespaces(err)
	case strings.Contains(text, self) && strings.Contains(text, "permission denied"):
		return &Error{Public: "sandboxes cannot execute the abadge-sandbox binary; chmod it to 0755", Detail: text}
	}
	return err
}
