package audit

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// maxLine is well past the longest row that is ever written.
const maxLine = 1 << 20

// ScanFile is Log.Scan for a file of rows, one on each line.
func ScanFile(name string, r io.Reader, each func(id int64, line []byte) error) error {
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, maxLine)
	for n := 1; lines.Scan(); n++ {
		line := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(line) == 0 {
			continue
		}
		row, err := ParseRow(line)
		if err != nil {
			return fmt.Errorf("%s:%d: %w", name, n, err)
		}
		if err := each(row.ID, line); err != nil {
			return err
		}
	}
	if err := lines.Err(); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// A mirror is the file of --audit. A nil mirror writes nothing.
type mirror struct {
	file *os.File
	head Head // when it was opened
	size int64
}

func newMirror(file *os.File) (*mirror, error) {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil, errors.New("the audit file must be a regular file")
	}
	if unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		return nil, errors.New("another command is writing that audit file; give each its own")
	}
	m := &mirror{file: file, size: info.Size()}
	return m, ScanFile(file.Name(), file, func(id int64, line []byte) error {
		m.head = headOf(id, line)
		return nil
	})
}

func (m *mirror) start() Head {
	if m == nil {
		return Head{}
	}
	return m.head
}

func (m *mirror) append(lines [][]byte) error {
	if m == nil || len(lines) == 0 {
		return nil
	}
	n, err := m.file.WriteAt(append(bytes.Join(lines, []byte("\n")), '\n'), m.size)
	if err == nil {
		err = m.file.Sync()
	}
	if err != nil {
		// Half a line would spoil every row after it.
		return errors.Join(err, m.file.Truncate(m.size))
	}
	m.size += int64(n)
	return nil
}
