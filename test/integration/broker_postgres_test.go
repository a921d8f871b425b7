package integration

import (
	"fmt"
	"strings"
	"testing"

	"abadge-sandbox/internal/broker/brokertest"
)

func TestBrokerPostgres(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		ca := brokertest.NewCA(t)
		server := brokertest.StartPostgres(t, ca, "db.test")
		caFile := h.publicFile("ca.pem", brokertest.Read(t, ca.File))
		const network = "[network]\nhosts = { \"db.test\" = \"127.0.0.1\", \"other.test\" = \"127.0.0.1\" }\n"
		h.addFields("login", map[string]string{"username": "ops", "password": server.Password})
		h.setPolicy(network)
		h.addPreset("postgres", "host=db.test:"+brokertest.Port(server.Addr), "database=app", "ca_file="+caFile)
		h.start()
		c := h.connect()

		h.wantNowhere(c, `set -e; seq 100000 >rows; psql -qc 'create table t (n int)' -c '\copy t from rows'
			psql sslmode=verify-full -c 'copy t to stdout' | cmp - rows; pg_dump | grep -qx 100000`,
			"PGPASSWORD=", func() []string { return []string{server.Password[4:]} })
		c.prints("canceling statement", `psql -c 'select pg_sleep(300)' 2>&1 &
			until psql -Atc "select wait_event from pg_stat_activity" | grep -q PgSleep; do :; done
			kill -INT $!; wait`)

		c.failsWith(2, "does not list this database", "psql payroll -c select")
		c.failsWith(2, "logs in only as", "psql -U other -c select")
		c.failsWith(2, "not this run's stand-in", "PGPASSWORD="+strings.TrimSpace(c.prints("standin", "printenv PGPASSWORD"))+" psql -c select")
		h.wantTraffic("postgres", "allowed ops: connect app", "allowed ops: cancel", "denied ops: connect payroll", "denied other: connect app")

		h.wantRevoked(c, "psql -c 'select pg_sleep(300)'", server.Sleeping)

		to := func(name, addr string) {
			h.setPolicy(network + grant("g", "brokered", "token", "output = true", fmt.Sprintf("ca_file = %q", caFile),
				fmt.Sprintf(`postgres = { host = "%s:%s", databases = ["app"] }`, name, brokertest.Port(addr))))
		}
		to("other.test", server.Addr)
		c.failsWith(2, "certificate is not trusted", "psql -c select")
		for why, theirs := range map[string]*brokertest.CA{
			"server refused TLS": nil, "certificate is not trusted": brokertest.NewCA(t), "server requested password authentication": ca,
		} {
			impostor := brokertest.StartImpostor(t, theirs)
			to("db.test", impostor.Addr)
			c.failsWith(2, why, "psql -c select")
			if impostor.Heard(server.Password) {
				t.Errorf("%s: the impostor got the password", why)
			}
		}
	})
}

func TestBrokerPostgresClientCert(t *testing.T) {
	t.Parallel()
	h, ca := anyHost(t), brokertest.NewCA(t)
	server := brokertest.StartPostgres(t, ca, "127.0.0.1")
	server.Admin("create database by_cert").Want(t, 0)
	h.addFields("login", map[string]string{"username": "ops", "password": server.Password})
	cert, key := ca.IssuePEM(t, "ops")
	h.addItem("cert", "", "--kind", "certificate", "--field", "cert=@"+h.ownerFile("cert", cert), "--field", "key=@"+h.ownerFile("key", key))
	policy := grant("g", "brokered", "token", "output = true", fmt.Sprintf("ca_file = %q", h.publicFile("ca.pem", brokertest.Read(t, ca.File))),
		fmt.Sprintf(`postgres = { host = %q, databases = ["by_cert"] }`, server.Addr))
	h.setPolicy(policy)
	h.start()
	c := h.connect()
	c.failsWith(2, "requires a valid client certificate", "psql -c select")
	h.setPolicy(policy + `client_cert = "cert"`)
	c.prints("by_cert", "psql -c 'select current_database()'")
}
