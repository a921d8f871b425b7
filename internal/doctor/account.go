package doctor

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
)

// An Account is what the checks know of an agent's user.
type Account struct {
	Name   string
	UID    int
	Groups map[int]string // names by gid, the primary group included
	// Bare is a uid with no entry in the account database.
	Bare        bool
	HasPassword bool
	// Invoker is set for the account that is running this program through sudo.
	Invoker bool
}

// LookupAccount reads an account from the host's databases.
func LookupAccount(uid int) (Account, error) {
	u, err := user.LookupId(strconv.Itoa(uid))
	if _, bare := errors.AsType[user.UnknownUserIdError](err); bare {
		return Account{Name: strconv.Itoa(uid), UID: uid, Bare: true}, nil
	} else if err != nil {
		return Account{}, err
	}
	gids, err := u.GroupIds()
	if err != nil {
		return Account{}, fmt.Errorf("groups of %s: %w", u.Username, err)
	}
	a := Account{Name: u.Username, UID: uid, Groups: map[int]string{}, Invoker: os.Getenv("SUDO_UID") == u.Uid}
	for _, id := range gids {
		gid, _ := strconv.Atoi(id)
		a.Groups[gid] = id
		if g, err := user.LookupGroupId(id); err == nil {
			a.Groups[gid] = g.Name
		}
	}
	shadow, _ := os.ReadFile("/etc/shadow")
	a.HasPassword = hasPassword(string(shadow), a.Name)
	return a, nil
}

func hasPassword(shadow, name string) bool {
	for line := range strings.Lines(shadow) {
		if hash, ok := strings.CutPrefix(line, name+":"); ok {
			return !strings.HasPrefix(hash, "!") && !strings.HasPrefix(hash, "*")
		}
	}
	return false
}

// groupPower says what membership of a group gives away, if anything.
func groupPower(name string) string {
	switch name {
	case "root", "sudo", "wheel", "admin", "google-sudoers":
		return "is for administrators"
	case "docker", "lxd", "incus-admin", "libvirt", "microk8s":
		return "controls a service that runs anything as root"
	case "disk", "kmem", "shadow":
		return "reads what only root should"
	case "adm", "systemd-journal":
		return "reads the daemon's log, where a command can leave a value"
	case "abadge":
		return "is the keeper's"
	}
	return ""
}

// sharedAccount reports whether other software commonly runs under the name.
func sharedAccount(name string) bool {
	return slices.Contains([]string{"nobody", "daemon", "www-data", "apache", "nginx", "postgres", "abadge"}, name)
}

// CheckAccount checks that a is dedicated to an agent and holds no power.
func CheckAccount(a Account) []Finding {
	const cure = "give the agent an account of its own with 'abadge-sandbox host setup --agent-user NAME'"
	c := check{name: "account", subject: a.Name}
	switch {
	case a.UID == 0:
		c.add(Fail, cure, "is root")
	case a.Invoker:
		c.add(Fail, cure, "is an administrator's: it ran this command through sudo")
	case sharedAccount(a.Name):
		c.add(Fail, cure, "is shared with other services, which get the agent's grants")
	case a.HasPassword:
		c.add(Warn, "if no person uses it, run 'passwd --lock "+a.Name+"'", "has a password, as a person's account does")
	}
	for _, group := range slices.Sorted(maps.Values(a.Groups)) {
		if power := groupPower(group); power != "" {
			c.add(Fail, fmt.Sprintf("run 'gpasswd --delete %s %s' and restart the agent", a.Name, group),
				"is in the group %s, which %s", group, power)
		}
	}
	return c.orOK("dedicated, and in no powerful group")
}
