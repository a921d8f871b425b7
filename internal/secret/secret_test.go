package secret

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestValueDoesNotPrint(t *testing.T) {
	v := New([]byte("hunter2"))
	holder := struct {
		Open   Value
		hidden Value
		Fields Fields
	}{v, v, Fields{"a": v}}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"} {
		got := fmt.Sprintf(verb, holder)
		for _, form := range []string{"hunter2", "68756e", "104 117", "0x68, 0x75"} {
			if strings.Contains(got, form) {
				t.Errorf("%s printed %s", verb, got)
			}
		}
	}
	if _, err := json.Marshal(holder); err == nil {
		t.Error("a value was marshalled")
	}
}

func TestWipe(t *testing.T) {
	b := []byte("hunter2")
	Fields{"a": New(b)}.Wipe()
	if !bytes.Equal(b, make([]byte, 7)) {
		t.Errorf("after Wipe: %q", b)
	}
}

func TestReadLimit(t *testing.T) {
	if v, err := Read(bytes.NewReader(make([]byte, MaxSize))); err != nil || len(v.Reveal()) != MaxSize {
		t.Errorf("at the limit: %v", err)
	}
	if _, err := Read(bytes.NewReader(make([]byte, MaxSize+1))); !errors.Is(err, ErrTooLarge) {
		t.Errorf("past the limit: %v", err)
	}
}
