package keeper

import (
	"encoding/json"
	"strings"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/broker/aws"
	"abadge-sandbox/internal/broker/postgres"
	"abadge-sandbox/internal/broker/ssh"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/wire"
)

// protocolBroker returns the broker for one item under the brokered grant g, or
// nil if g has only HTTP rules.
func (k *Keeper) protocolBroker(g *policy.Grant, host broker.Host) (b broker.Broker, err error) {
	if g.Protocol == (policy.Protocol{}) {
		return nil, nil
	}
	spread(host.Fields)
	switch {
	case g.SSH != nil:
		var knownHosts secret.Value
		if knownHosts, err = k.readSource(g.KnownHosts); err != nil {
			k.log.Warn("cannot read known_hosts", "grant", g.Name, "error", err)
			return nil, wire.Refuse(wire.SourceUnavailable, "the file of %s cannot be read", g.KnownHosts).
				WithGrant(g.Name).WithHint("ask the operator to check it")
		}
		b, err = ssh.New(g.SSH, knownHosts.Reveal(), host)
	case g.AWS != nil:
		b, err = aws.New(g.AWS, g.Agent.Name, host)
	default:
		b, err = postgres.New(g.Postgres, host)
	}
	if err != nil {
		return nil, wire.Refuse(wire.FieldNotFound, "%v", err).WithGrant(g.Name).WithHint("ask the operator to update the item")
	}
	return b, nil
}

// spread adds the fields that an item's one value stands for, since a variable
// or a file can give no more than one: a JSON object's members, or an SSH key.
func spread(fields secret.Fields) {
	value, ok := fields["value"]
	if !ok || len(fields) > 1 {
		return
	}
	text := strings.TrimPrefix(string(value.Reveal()), "\ufeff")
	var members map[string]string
	_ = json.Unmarshal([]byte(text), &members) // A member that is not text, such as a port, is left empty.
	if members == nil && strings.Contains(text, "PRIVATE KEY-----") {
		members = map[string]string{"private_key": text}
	}
	delete(members, "value")
	for name, member := range members {
		fields[name] = secret.New([]byte(member))
	}
}

// describeProtocol tells the agent where a broker leads, and no path of the host's.
func describeProtocol(g *policy.Grant, entry *wire.Grant) {
	switch {
	case g.SSH != nil:
		entry.SSH = &wire.SSH{Hosts: g.SSH.Hosts, Commands: g.SSH.Commands}
	case g.AWS != nil:
		entry.AWS = &wire.AWS{Region: g.AWS.Region, Services: g.AWS.Services, SessionPolicy: g.AWS.SessionPolicy}
	case g.Postgres != nil:
		entry.Postgres = &wire.Postgres{Host: g.Postgres.Host, Databases: g.Postgres.Databases}
	}
}
