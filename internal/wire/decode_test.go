package wire

import (
	"encoding/json"
	"errors"
	"testing"
)

// What is accepted has one reading: any other parser sees the same command.
func FuzzDecode(f *testing.F) {
	f.Add(`{"op":"use_secret","args":{"command":"sh","args":["-c","x"],"also":[{"itemId":"a"},null],"timeoutSeconds":1},"shell":{"env":{"A":"Yg=="}}}`)
	f.Add(`{"op":"use_secret","args":{"command":"a","Command":"b"}}`)
	f.Fuzz(func(t *testing.T, line string) {
		request, err := Decode[Request]([]byte(line))
		var args UseSecret
		if err == nil {
			args, err = Decode[UseSecret](request.Args)
		}
		if refusal, ok := errors.AsType[*Error](err); err != nil {
			if !ok || refusal.Code != ValidationError {
				t.Errorf("not a clean refusal: %v", err)
			}
			return
		}
		var plain map[string]json.RawMessage
		var command string
		_ = json.Unmarshal(request.Args, &plain)
		if _ = json.Unmarshal(plain["command"], &command); command != args.Command {
			t.Errorf("read as %q and as %q", args.Command, command)
		}
	})
}
