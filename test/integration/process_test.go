package integration

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// procField returns the first word of a line of /proc/PID/file, or "".
func procField(pid int, file, name string) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	for line := range strings.Lines(string(data)) {
		if rest, ok := strings.CutPrefix(line, name+":"); ok {
			return append(strings.Fields(rest), "")[0]
		}
	}
	return ""
}

func procNumber(pid int, file, name string) int {
	n, _ := strconv.Atoi(procField(pid, file, name))
	return n
}

func cmdline(pid int) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return strings.TrimSpace(strings.ReplaceAll(string(data), "\x00", " "))
}

// children lists the processes whose parent is pid.
func children(pid int) (found []int) {
	entries, _ := os.ReadDir("/proc")
	for _, e := range entries {
		if child, err := strconv.Atoi(e.Name()); err == nil && procNumber(child, "status", "PPid") == pid {
			found = append(found, child)
		}
	}
	return found
}

func descendants(pid int) (found []int) {
	for _, child := range children(pid) {
		found = append(append(found, child), descendants(child)...)
	}
	return found
}

func alive(pid int) bool {
	state := procField(pid, "status", "State")
	return state != "" && state != "Z" && state != "X"
}

func (h *host) keeperPID() int   { return h.daemon.Process.Pid }
func (h *host) launcherPID() int { return children(h.keeperPID())[0] }

// running lists this daemon's processes whose command line is line.
func (h *host) running(line string) []int {
	return slices.DeleteFunc(descendants(h.keeperPID()), func(pid int) bool { return cmdline(pid) != line })
}

// awaitRunning returns the one process with that command line.
func (h *host) awaitRunning(line string) (pid int) {
	h.t.Helper()
	eventually(h.t, line+" runs", func() bool {
		if found := h.running(line); len(found) == 1 {
			pid = found[0]
		}
		return pid != 0
	})
	return pid
}

func awaitDeath(t testing.TB, pids ...int) {
	t.Helper()
	eventually(t, fmt.Sprint("none is left of ", pids), func() bool { return !slices.ContainsFunc(pids, alive) })
}

// cgroupOf returns the directory of the pids cgroup that pid is in.
func cgroupOf(t testing.TB, pid int) (dir string) {
	t.Helper()
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	must(t, err)
	for line := range strings.Lines(string(data)) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if parts[1] == "pids" || parts[1] == "" && dir == "" {
			dir = filepath.Join("/sys/fs/cgroup", parts[1], parts[2])
		}
	}
	return dir
}

// assertOnNoDisk looks for value in every file of the installation and the workspace.
func (h *host) assertOnNoDisk(value string) {
	h.t.Helper()
	searched := 0
	must(h.t, filepath.WalkDir(h.dir, func(path string, e fs.DirEntry, err error) error {
		if err != nil || !e.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		if searched++; bytes.Contains(data, []byte(value)) {
			h.t.Errorf("%s holds the value", path)
		}
		return err
	}))
	if searched < 3 {
		h.t.Errorf("searched only %d files", searched)
	}
}

// sleeper is a background run that goes on until it is stopped.
var sleeper = args{"itemId": "token", "command": "sleep", "args": []string{"3600"}, "background": true}

const sleeperLine = "sleep 3600"
