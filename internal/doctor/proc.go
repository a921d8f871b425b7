package doctor

import (
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// checkProc checks that a cannot list other accounts' processes. A command that
// holds a value may put it in its arguments, which no namespace hides.
func checkProc(proc fs.FS, a Account) []Finding {
	const cure = "mount /proc with hidepid=invisible, or run the agent only in a unit with ProtectProc=invisible"
	c := check{name: "hidepid", subject: a.Name}
	// Each mount namespace has its own /proc, so what counts is the one that
	// each of the account's processes sees.
	pids := processesOf(proc, a.UID)
	for _, pid := range pids {
		if seesOthers(proc, pid, a) {
			c.add(Fail, cure, "its process %s can read the arguments of pinned and open commands", pid)
			return c.findings
		}
	}
	switch {
	case !seesOthers(proc, "self", a):
		return c.orOK("/proc hides other accounts' processes")
	case len(pids) > 0:
		return c.orOK("/proc is open on the host, but hidden from each running process of the account")
	}
	c.add(Warn, cure, "/proc shows the arguments of pinned and open commands to every account")
	return c.findings
}

func processesOf(proc fs.FS, uid int) []string {
	var pids []string
	files, _ := fs.Glob(proc, "[0-9]*/status")
	for _, file := range files {
		status, _ := fs.ReadFile(proc, file)
		if strings.Contains(string(status), "\nUid:\t"+strconv.Itoa(uid)+"\t") {
			pids = append(pids, strings.TrimSuffix(file, "/status"))
		}
	}
	return pids
}

// seesOthers reports whether a, with the mounts of pid, sees every process.
func seesOthers(proc fs.FS, pid string, a Account) bool {
	f, err := proc.Open(pid + "/mountinfo")
	if err != nil {
		return pid == "self" // any other has ended
	}
	defer f.Close()
	mounts, err := mountinfo.GetMountsFromReader(f, func(m *mountinfo.Info) (skip, stop bool) {
		return m.Mountpoint != "/proc", false
	})
	if err != nil || len(mounts) == 0 {
		return err != nil
	}
	// The last mount covers the others. The kernel shows hidepid only when it is on.
	options := strings.Split(mounts[len(mounts)-1].VFSOptions, ",")
	for gid := range a.Groups {
		if slices.Contains(options, "gid="+strconv.Itoa(gid)) {
			return true
		}
	}
	return !slices.ContainsFunc(options, func(o string) bool { return strings.HasPrefix(o, "hidepid=") })
}
