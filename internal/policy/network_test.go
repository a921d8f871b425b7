package policy

import (
	"strings"
	"testing"
)

func withNetwork(level, keys string) (*Policy, error) {
	text := "[agent.a]\nuser = '7'\n[grant.g]\nagent = 'a'\nitem = 'i'\nlevel = '" + level + "'\n" + keys
	return Parse([]File{{Path: "/etc/p/policy.toml", Data: []byte(text)}}, nil)
}

func TestNetworkErrorsGiveTheLineAndNotTheText(t *testing.T) {
	for keys, want := range map[string]string{
		"http = [\n'https://a.test/',\n'https://u:canary@a.test/']": ":9: grant.g.http: a rule may not hold a user",
		"deny = ['canary']":                                  ":7: grant.g.deny: want a URL",
		"connect = ['canary']":                               ":7: grant.g.connect: want host:port",
		"http = 'https://canary.test/'":                      ":7: grant.g.http: want a list in [ ], each entry a string",
		"connect = [{Host = 'canary', Port = 1}]":            ":7: grant.g.connect: ",
		"http = ['http://canary.test/**']":                   ":7: grant.g.http: entry 1 needs https",
		"pubic = []":                                         `did you mean "public"`,
		"[network]\nhosts = {'a.test' = 'canary'}":           ":8: network.hosts: want an IP address",
		"[network]\nhosts = {'*.canary.test' = '127.0.0.1'}": ":8: network.hosts: want exact host names",
	} {
		if _, err := withNetwork("brokered", keys); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "canary") {
			t.Errorf("%s: got %v", keys, err)
		}
	}
	for _, keys := range []string{"headers = ['X-Key']", "http = ['https://a.test/**']\nclient_cert = 'i'"} {
		if _, err := withNetwork("open", keys); err == nil {
			t.Errorf("an open grant takes %s", keys)
		}
	}
}

func TestOnlyItsOwnHostsChangeAGrant(t *testing.T) {
	fingerprintWith := func(keys string) string {
		p, err := withNetwork("brokered", keys)
		if err != nil {
			t.Fatal(err)
		}
		return p.Grants["g"].Fingerprint
	}
	const base = "http = ['GET https://a.test/**']\n"
	for more, changes := range map[string]bool{
		"[network]\nhosts = {'b.test' = '127.0.0.1'}": false,
		"[network]\nhosts = {'a.test' = '127.0.0.1'}": true,
		"[network]\nca_files = ['ca.pem']":            true,
		"deny = ['https://a.test/x']":                 true,
		"connect = ['a.test:22']":                     true,
		"ca_file = 'ca.pem'":                          true,
	} {
		if got := fingerprintWith(base+more) != fingerprintWith(base); got != changes {
			t.Errorf("%s: changes the grant: %v", more, got)
		}
	}
}
