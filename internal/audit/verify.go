package audit

import (
	"errors"
	"fmt"
)

// A Verifier checks a log's rows, given to it oldest first.
type Verifier struct {
	// Saved is a head noted earlier, if any. The chain has no key, so only a
	// head kept elsewhere shows a cut tail or a log rewritten whole.
	Saved Head

	Head Head // the last row so far
	Rows int64

	start, prunedTo Head
}

// Add checks the next row.
func (v *Verifier) Add(_ int64, line []byte) error {
	row, err := ParseRow(line)
	if err != nil {
		return fmt.Errorf("the row after %d is damaged", v.Head.ID)
	}
	if v.Rows == 0 {
		v.start = Head{row.ID - 1, row.Prev}
		v.Head = v.start
	}
	open, written := cutHash(line)
	switch {
	case hash(open) != written:
		return fmt.Errorf("row %d was edited", v.Head.ID+1)
	case row.ID != v.Head.ID+1:
		return fmt.Errorf("row %d follows row %d: rows were removed or reordered", row.ID, v.Head.ID)
	case row.Prev != v.Head.Hash:
		return fmt.Errorf("row %d does not follow from row %d: one of them was replaced", row.ID, v.Head.ID)
	case row.ID == v.Saved.ID && written != v.Saved.Hash:
		return fmt.Errorf("row %d is not the saved head: the log was rewritten", row.ID)
	}
	if row.Event == Pruned {
		v.prunedTo, _ = ParseHead(row.Detail)
	}
	v.Head, v.Rows = Head{row.ID, written}, v.Rows+1
	return nil
}

// Finish checks the two ends.
func (v *Verifier) Finish() error {
	switch {
	case v.start != v.prunedTo:
		return fmt.Errorf("the log starts at row %d and should at row %d: rows were removed", v.start.ID+1, v.prunedTo.ID+1)
	case v.Saved.ID > v.Head.ID:
		return fmt.Errorf("the log ends at row %d, before the saved head: its tail was cut", v.Head.ID)
	case v.Saved.ID != 0 && v.Saved.ID <= v.start.ID && v.Saved != v.start:
		return errors.New("the saved head is older than the oldest row kept, so it proves nothing")
	}
	return nil
}
