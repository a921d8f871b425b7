package ns

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"testing"

	"abadge-sandbox/internal/link"
)

// receive passes data through a real link, as if a process had sent it.
func receive[M any](t *testing.T, data []byte) (M, error) {
	ours, theirs, err := link.Pair()
	if err != nil {
		t.Fatal(err)
	}
	conn, err := link.New(ours, fromInitLimit)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := theirs.Write(data[:min(len(data), 1<<16)]); err != nil {
		t.Fatal(err)
	}
	theirs.Close()
	message, _, err := link.Receive[M](conn)
	return message, err
}

func frame(body string) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...)
}

func TestTheLaunchersVocabularyIsClosed(t *testing.T) {
	for body, want := range map[string]bool{
		`{"Seq":1,"Load":true}`:                  true,
		`{"Seq":1,"Claim":[{"Name":"g"}]}`:       true,
		`{"Seq":1}`:                              false,
		`{"Seq":1,"Load":true,"Kill":2}`:         false,
		`{"Seq":1,"Load":true}{}`:                false,
		`{"Seq":1,"Claim":[{"Workspace":"/"}]}`:  false,
		`{"Policy":{"Dir":"/tmp"},"Pool":true}`:  false,
		`{"Open":"` + string(make([]byte, 5000)): false,
	} {
		if r, err := receive[request](t, frame(body)); (err == nil && r.wellFormed()) != want {
			t.Errorf("%.50q: %+v, %v", body, r, err)
		}
	}
	if f, err := (&launcher{}).open(os.Args[0]); err == nil {
		t.Errorf("the launcher opened the path %s", f.Name())
	}
}

// What is accepted must mean the same when it is sent again.
func FuzzMessages(f *testing.F) {
	for _, body := range []string{
		`{"Seq":1,"Claim":[{"Name":"g","Fingerprint":"f"}]}`, `{"Exit":{"Code":1,"Trouble":2}}`,
		`{"Prepare":{"Argv":["a"],"Env":["QT1i"],"Files":[{"Path":"/a","Data":"YQ=="}],"Listen":[{"Network":"tcp"}]}}`,
	} {
		f.Add(frame(body))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		stable[request](t, data)
		stable[order](t, data)
		stable[report](t, data)
	})
}

func stable[M any](t *testing.T, data []byte) {
	message, err := receive[M](t, data)
	first, _ := json.Marshal(message)
	if err != nil || len(first) > fromInitLimit {
		return
	}
	message, err = receive[M](t, frame(string(first)))
	if second, _ := json.Marshal(message); err != nil || string(first) != string(second) {
		t.Errorf("%s became %s: %v", first, second, err)
	}
}
