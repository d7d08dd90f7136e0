# One kind of work at a time has all the devices.
schedule: staged
