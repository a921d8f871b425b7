package keeper

import (
	"testing"

	"abadge-sandbox/internal/secret"
)

func TestSpread(t *testing.T) {
	const key = "-----BEGIN OPENSSH PRIVATE KEY-----"
	for _, value := range []string{key, `{"private_key": "` + key + `"}`, `{"port": 22, "private_key": "` + key + `"}`} {
		fields := secret.Fields{"value": secret.New([]byte(value))}
		spread(fields)
		if got := string(fields["private_key"].Reveal()); got != key {
			t.Errorf("%s gave the key %s", value, got)
		}
	}
}
