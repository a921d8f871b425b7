PREFIX ?= /usr/local

.PHONY: install package vagrant-test

install: build
	@packaging/install '$(PREFIX)' '$(DESTDIR)'

package: build
	packaging/package

vagrant-test: package
	test/vagrant/run
